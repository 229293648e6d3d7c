"""The templates and words of the built-in tasks. Words that a tokenizer splits are left out."""

# In GPT-2 these have one length, and their names stand at the same positions.
IOI_TEMPLATES = (
    "When {first} and {second} got to the {place}, {subject} handed a {thing} to",
    "After {first} and {second} walked to the {place}, {subject} gave a {thing} to",
    "While {first} and {second} were at the {place}, {subject} passed a {thing} to",
    "When {first} and {second} arrived at the {place}, {subject} gave the {thing} to",
)
SPAN_TEMPLATE = "The {event} lasted from the year {year} to the year {century}"
AGREEMENT_TEMPLATE = "The {subject} {preposition} the {distractor}"
# The country is never first or last, so that its tokens are apart from both the start and the end.
CAPITAL_TEMPLATES = (
    "The capital of {country} is",
    "The capital city of {country} is",
    "The capital of {country} is the city of",
    "The capital of {country} is called",
    "The name of the capital of {country} is",
    "The government of {country} sits in its capital,",
    "In {country}, the capital city is",
    "We flew to {country} and landed in its capital,",
    "Most visitors to {country} start in the capital,",
    "The embassy in {country} is in the capital city of",
)
CAPITAL_QUESTIONS = tuple(
    f"{opening}{question}"
    for opening in ("", "Hi! ", "Quick question. ", "I forgot. ")
    for question in (
        "What is the capital of {country}?",
        "What's the capital of {country}?",
        "Which city is the capital of {country}?",
        "Tell me the capital of {country}.",
        "Name the capital of {country}.",
        "Do you know the capital of {country}?",
        "Can you tell me the capital of {country}?",
        "What is the capital of {country} called?",
    )
)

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
# Singular and plural.
NOUNS = """
    actor/actors artist/artists athlete/athletes author/authors boy/boys child/children
    customer/customers dancer/dancers doctor/doctors driver/drivers editor/editors farmer/farmers
    friend/friends girl/girls guest/guests king/kings lawyer/lawyers man/men manager/managers
    neighbor/neighbors officer/officers parent/parents player/players scientist/scientists
    senator/senators singer/singers soldier/soldiers student/students teacher/teachers
    visitor/visitors woman/women worker/workers writer/writers bird/birds car/cars cat/cats dog/dogs
    door/doors horse/horses key/keys road/roads table/tables tree/trees truck/trucks window/windows
"""
PREPOSITIONS = "behind beside by near opposite with"
# No capital's name is part of its country's, so none can be copied from the prompt.
CAPITALS = """
    Afghanistan: Kabul; Argentina: Buenos Aires; Australia: Canberra; Austria: Vienna
    Bangladesh: Dhaka; Belgium: Brussels; Bulgaria: Sofia; Canada: Ottawa; Chile: Santiago
    China: Beijing; Colombia: Bogota; Costa Rica: San Jose; Croatia: Zagreb; Cuba: Havana
    Denmark: Copenhagen; Egypt: Cairo; England: London; Ethiopia: Addis Ababa; Finland: Helsinki
    France: Paris; Germany: Berlin; Ghana: Accra; Greece: Athens; Hungary: Budapest
    Iceland: Reykjavik; Indonesia: Jakarta; Iran: Tehran; Iraq: Baghdad; Ireland: Dublin
    Italy: Rome; Jamaica: Kingston; Japan: Tokyo; Kenya: Nairobi; Lebanon: Beirut; Libya: Tripoli
    Malaysia: Kuala Lumpur; Nepal: Kathmandu; New Zealand: Wellington; Nigeria: Abuja
    North Korea: Pyongyang; Northern Ireland: Belfast; Norway: Oslo; Pakistan: Islamabad; Peru: Lima
    Poland: Warsaw; Portugal: Lisbon; Qatar: Doha; Romania: Bucharest; Russia: Moscow
    Saudi Arabia: Riyadh; Scotland: Edinburgh; Serbia: Belgrade; South Korea: Seoul; Spain: Madrid
    Sweden: Stockholm; Switzerland: Bern; Syria: Damascus; Thailand: Bangkok; Turkey: Ankara
    Venezuela: Caracas; Vietnam: Hanoi; Wales: Cardiff; the Bahamas: Nassau
    the Czech Republic: Prague; the Netherlands: Amsterdam; the Philippines: Manila
    the United Arab Emirates: Abu Dhabi; the United States: Washington
"""
