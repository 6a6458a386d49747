"""explain, compare, tune, and the timers behind them."""
