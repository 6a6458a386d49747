"""From CUDA C++ to PTX and cubins, through NVRTC. Start reading at program.py."""
