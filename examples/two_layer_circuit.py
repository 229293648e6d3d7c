"""Find the two-layer model's induction circuit, then watch it make one prediction."""

import circuit_probe as cp

model = cp.load("toy-2l")
circuit = cp.find_induction_circuit(model, n_sequences=8)
print(circuit)
cp.plot(circuit).savefig("circuit.png")

prompt = "Harry Potter went home. Then Harry"
answer = model.to_tokens(" Potter", prepend_bos=False)[0, 0]
print(f"\nThe largest paths to {model.to_string(answer)!r}:")
print(cp.expand_paths(model, prompt, token=answer).head(5).to_string(index=False))


def probability():
    return model(prompt)[0, -1].softmax(-1)[answer].item()


print(f"\nIts probability is {probability():.3f}.")
with cp.ablated(model, circuit.heads.query("role == 'induction'")["label"]):
    print(f"Without the induction heads it is {probability():.3f}.")
