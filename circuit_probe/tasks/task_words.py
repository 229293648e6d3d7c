"""The templates and words of the built-in tasks. Words that a tokenizer splits are left out."""

# In GPT-2 these have one length, and their names stand at the same positions.
IOI_TEMPLATES = (
    "When {first} and {second} got to the {place}, {subject} handed a {thing} to",
    "After {first} and {second} walked to the {place}, {subject} gave a {thing} to",
    "While {first} and {second} were at the {place}, {subject} passed a {thing} to",
    "When {first} and {second} arrived at the {place}, {subject} gave the {thing} to",
)
SPAN_TEMPLATE = "The {event} lasted from the year {year} to the year {century}"

NAMES = """
    Adam Alan Alex Alice Amy Andrew Anna Anne Ben Bob Brian Carl Charles Chris Claire Dan Daniel
    David Edward Emily Emma Eric Frank George Hannah Harry Helen Henry Jack Jacob James Jane Jason
    Jim Joe John Joseph Julia Karen Kate Kevin Laura Lisa Lucy Luke Maria Mark Martin Mary Michael
    Mike Nancy Patrick Paul Peter Rachel Richard Robert Ruth Ryan Sam Sarah Simon Steve Susan Thomas
    Tim Tom Victor William
"""
PLACES = """
    airport bank beach cafe farm garden gym hotel kitchen lake library market museum office park
    river school station theater zoo
"""
THINGS = """
    bag ball book bottle box camera card coat coin cup gift hat key letter map note pen pencil
    sandwich ticket
"""
EVENTS = """
    alliance blockade boom campaign conflict construction crisis dispute drought dynasty empire
    epidemic exile expedition famine feud friendship journey marriage migration mission occupation
    partnership peace plague rebellion reign revolt rivalry siege struggle treaty trial truce voyage
    war
"""
