"""`make demo`: the bundled toy's heads, its circuit found in two ways, and a report."""

import circuit_probe as cp

model = cp.load("toy-2l")
circuit = cp.find_induction_circuit(model, n_sequences=8)

print("The share of each head's attention on its targets, on repeated random tokens:\n")
columns = ["label", "previous_token", "duplicate_token", "induction", "role"]
print(circuit.heads[columns].round(2).to_string(index=False))
print(f"\n{circuit}\n")
task = cp.make_task("induction", model)
print("From pairs of prompts alone, with no knowledge of induction heads:\n")
print(f"{cp.find_circuit(model, task)}\n")
print(f"Report: {cp.report(model, 'report.html').resolve()}")
