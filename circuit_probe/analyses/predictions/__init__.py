"""Why a model said one token on one prompt. `explaining.py` gives the method, step by step."""
