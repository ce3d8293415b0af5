"""Records a small network's tensor operations once and plays them back, as a CUDA graph does on a GPU.

For a small MLP, torch's dispatch and autograd cost many times the arithmetic. Nothing here knows about DQN.
"""
