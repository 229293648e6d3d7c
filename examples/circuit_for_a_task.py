"""From pairs of prompts to a tested circuit. Try `python circuit_for_a_task.py gpt2 ioi`."""

import sys

import circuit_probe as cp

name, task_name = sys.argv[1:] or ("toy-2l", "induction")
model = cp.load(name)
task = cp.make_task(task_name, model, n=32)
print(f"The {task_name} task on {name}\n{task}\n")

# Which heads carry the difference, and where? One backward pass estimates them all.
heads = cp.patch(model, task, by_position=list(task.positions), method="gradient")
print(heads.nlargest(5, "effect")[["label", "position", "effect", "effect_sem"]].round(2))

circuit = cp.find_circuit(model, task)
print(f"\n{circuit}")
cp.export(circuit, "circuit.json")
cp.plot(circuit).savefig("circuit.pdf")

# Does it hold on prompts that the search has not seen?
fresh = cp.make_task(task_name, model, n=32, seed=1)
print(f"\n{cp.evaluate_circuit(model, fresh, cp.read_circuit('circuit.json')).round(2)}")
