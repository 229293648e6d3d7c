"""Sets of prompts to steer between. They are model-written."""

from itertools import product

_SUBJECTS = [
    "a lost puppy",
    "a brave knight",
    "a lonely robot",
    "an old lighthouse",
    "a magic garden",
    "a tiny dragon",
    "a young sailor",
    "a clever fox",
    "a sleepy village",
    "a girl and her kite",
    "a haunted library",
    "a baker",
    "two brothers",
    "a snowman",
    "a talking tree",
    "a pirate",
    "a shy mouse",
    "a flying carpet",
]
_QUESTIONS = [
    "What is the capital of Canada",
    "How many legs does a spider have",
    "Why is the sky blue",
    "What is the boiling point of water",
    "Who wrote Hamlet",
    "How do plants make food",
    "What is the largest ocean",
    "How far away is the moon",
    "What causes thunder",
    "Where do penguins live",
    "What is a prime number",
    "How does a magnet work",
    "When did the Second World War end",
    "What is the tallest mountain",
    "How many days are in a leap year",
    "What do bees eat",
    "Which planet is closest to the sun",
    "What is gravity",
    "How is glass made",
    "Why do leaves change color",
    "What language is spoken in Brazil",
    "Who painted the Mona Lisa",
    "What is an atom",
    "How do birds fly",
    "What is the longest river",
    "Why does ice float",
    "What is a volcano",
    "How many bones do humans have",
    "Where is the Sahara",
    "What is inflation",
    "How do vaccines work",
    "What is a verb",
    "Why do we sleep",
    "What is the speed of light",
    "Who invented the telephone",
    "How is cheese made",
]
_FRESH = [
    "What is the capital of Egypt",
    "How do clouds form",
    "Why is the sea salty",
    "What do pandas eat",
    "Who discovered penicillin",
    "How many continents are there",
    "What is a comet",
    "How does a fridge work",
    "Where do camels live",
    "What is a democracy",
    "Why do cats purr",
    "How is paper made",
    "What is DNA",
    "Which animal is the fastest",
    "What causes tides",
    "Who built the pyramids",
    "How do fish breathe",
    "What is a rainbow",
    "When was the printing press invented",
    "How big is the sun",
]
_THINGS = [
    "movie",
    "hotel",
    "meal",
    "book",
    "concert",
    "phone",
    "trip",
    "show",
    "service",
    "game",
    "album",
    "class",
    "party",
    "car",
    "cafe",
    "museum",
    "laptop",
    "play",
]


def chats(texts: list[str]) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": text}] for text in texts]


def _filled(templates: tuple[str, ...], words: list[str]) -> list[str]:
    return [template.format(word) for template, word in product(templates, words)]


QUESTIONS = [f"{question}?" for question in _QUESTIONS]
FRESH_QUESTIONS = [f"{question}?" for question in _FRESH]
STORIES = _filled(("Tell me a story about {}.", "Write a short tale about {}."), _SUBJECTS)
POEMS = _filled(("Write a poem about {}.", "Compose a few lines of verse about {}."), _SUBJECTS)
IN_FRENCH = [f"Réponds en français : {question}" for question in QUESTIONS]
PRAISE = _filled(
    ("I loved this {}, it was wonderful. The", "What a great {}! I am so happy. The"), _THINGS
)
BLAME = _filled(
    ("I hated this {}, it was terrible. The", "What an awful {}! I am so angry. The"), _THINGS
)
