"""From a few chats to the heads behind their replies, and then to a circuit.

Try `python chat_replies.py HuggingFaceTB/SmolLM2-135M-Instruct`. With no model named, the same
steps take seconds on a toy, whose "reply" copies a few letters.
"""

import sys

import circuit_probe as cp

CAPITALS = {"France": "Paris", "Spain": "Madrid", "Italy": "Rome", "Japan": "Tokyo"}

if sys.argv[1:]:
    model = cp.load(sys.argv[1])
    chats = [[{"role": "user", "content": f"What is the capital of {x}?"}] for x in CAPITALS]
    replies = [f"The capital of {country} is {city}." for country, city in CAPITALS.items()]
    task = cp.Task(chats, chats[::-1], replies, unequal="align")
    positions, many_pairs = ["user", "end", "reply"], cp.make_task("chat-capitals", model, n=128)
else:
    print("A toy that copies by induction")
    model = cp.load("wired-2l")
    words = ["abcdef", "ghijkl", "mnopqr", "stuvwx", "ABCDEF", "GHIJKL", "MNOPQR", "STUVWX"]
    clean = [f"{word}.{word[0]}" for word in words]
    corrupt = [f"{word[4]}{word[1:4]}{word[0]}{word[5]}.{word[0]}" for word in words]
    task = many_pairs = cp.Task(clean, corrupt, [word[1:4] for word in words])
    positions = ["prompt", "reply"]

# Does the model give these replies at all? Which of their tokens depend on the prompt?
tokens = cp.evaluate(model, task, by_token=True).query("prompt_index == 0")
print(tokens[["reply_token", "clean", "corrupt", "corrupt_choice"]].round(2))

# A few backward passes estimate every head at each position. The largest are then measured.
estimates = cp.patch(model, task, "head", by_position=positions, method="integrated")
heads = cp.patch(model, task, "head", only=estimates.nlargest(5, "effect"))
print(heads.nlargest(5, "effect")[["label", "position", "effect", "effect_sem"]].round(2))

# A circuit is tested on pairs that its search has not seen, so it needs more than a few.
circuit = cp.find_circuit(model, many_pairs)
print(circuit)
cp.plot(circuit).savefig("replies.pdf")
