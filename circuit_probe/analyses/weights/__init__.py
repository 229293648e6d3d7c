"""What is read from a model's weights, without running it on text.

`folding.py` gives any model's weights in one form, and the analyses here start from that. Matrices
act on row vectors. A head's `W_QK = W_Q W_Kᵀ` says where it looks, and its `W_OV = W_V W_O` what it
writes when it looks there.
"""
