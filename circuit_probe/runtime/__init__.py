"""The only code that starts or ends a tap: our own batched runs, and watching the user's."""
