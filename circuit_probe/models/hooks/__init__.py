"""Getting inside a forward pass: wrapping modules, undoing that, and computing in float32."""
