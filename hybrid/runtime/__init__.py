"""What every layer shares: devices, strides, faults, atomic writes, and all use of torch's private parts."""
