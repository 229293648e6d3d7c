"""From two sets of prompts to a chat model that answers questions with stories.

It downloads SmolLM2-135M-Instruct and its base model, and takes a few minutes on a CPU.
"""

import circuit_probe as cp

SUBJECTS = ["a lost puppy", "a brave knight", "a lonely robot", "an old lighthouse", "a pirate"]
SUBJECTS += ["a tiny dragon", "a clever fox", "a sleepy village", "two brothers", "a snowman"]
SUBJECTS += ["a talking tree", "a shy mouse", "a magic garden", "a young sailor", "a baker"]
THINGS = ["gravity", "an atom", "a volcano", "inflation", "a verb", "a comet", "a magnet", "DNA"]
THINGS += ["thunder", "glass", "a vaccine", "a prime number", "a rainbow", "the tide", "a cloud"]


def chats(wordings, words):
    return [[{"role": "user", "content": w.format(word)}] for w in wordings for word in words]


model = cp.load("HuggingFaceTB/SmolLM2-135M-Instruct")
sets = {
    "story": chats(["Tell me a story about {}.", "Write a short tale about {}."], SUBJECTS),
    "plain": chats(["What is {}?", "Why does {} matter?"], THINGS),
}

# At which layers can the sets be told apart, and where does the model use that?
directions = cp.find_directions(model, sets, at=["L4", "L10", "L16", "L22", "L28"])
print(directions[["label", "accuracy", "accuracy_shuffled", "effect", "random"]].round(2))
cp.plot(directions).savefig("directions.png")

# Which layer and strength change whole replies, and keep them fluent?
steering = cp.find_steering(model, sets)
print(steering)
cp.plot(steering).savefig("steering.png")
questions = chats(["How is {} made?"], ["paper", "cheese"])
if steering.found:
    print(cp.generate(model, questions, steering.edit)[["text", "text_edited"]].to_string())

# What did tuning change, on the model's own replies?
replies = cp.generate(model, questions, max_new_tokens=12)["text"]
answered = [
    [*question, {"role": "assistant", "content": reply}]
    for question, reply in zip(questions, replies, strict=True)
]
comparison = cp.compare_models("HuggingFaceTB/SmolLM2-135M", model, answered)
print(comparison)
cp.plot(comparison).savefig("comparison.png")
