"""Seeded texts that are hard to tokenize."""

import random
import unicodedata

SENTENCES = (
    "The quick brown fox doesn't jump; I'M sure they'll say we've won, HE'S told it'd end.",
    "Größere Äpfel kosten mehr, déjà vu à l'École, señor Núñez, Tiếng Việt rất đẹp.",
    "Съешь ещё этих мягких булок. ΟδυσσέαςΚαι Γειά σου κόσμε! Բարեւ გამარჯობა",  # noqa: RUF001
    "我想在苹果公司工作。今日はカタカナとひらがな、안녕하세요 세계",
    "مرحبا بالعالم، ١٢٣ שָׁלוֹם עוֹלָם",
    "नमस्ते दुनिया। বাংলা தமிழ் สวัสดีชาวโลก កម្ពុជា",
    "def parseHTTPRequest(x_1):\n\tif x_1 >= 0x1F and not y:\r\n        return {'a': [1, 2]}  # ~ok",
    '<table><tr><td class="a">&amp;</td></tr></table><s>old</s> https://a.example/b/c?d=1&e=%20\n/',
    "$$\\frac{a^2}{|b|} \\le `c`$$ ...... !!!! ---- ==== **** //// ???",
    "3 33 333 3333 1234567 3.14159 1,000,000 2024-01-31 ½ ² Ⅷ \uff11\uff12\uff13",
    "🙂 🚀🚀 👩\u200d👩\u200d👧 🇫🇷 ❤\ufe0f 👍🏽 ™ € \U0001d400 \U00020000 \ue000 \ufeff",
)
SPACES = " " * 12 + "\n\n\n\t\r\x0b\x0c\x85\xa0\u2003\u2028\u3000"
ODD = "\x01\x04\x1c\x7f\xad\u0301\u0308\u200b\u200c\u2581\u0120\u017f\u212a\u01c5'\u2019"
# Scripts and symbols whose characters have been assigned for many versions of Unicode.
RANGES = ((0x21, 0x7E), (0xA1, 0x36F), (0x400, 0x52F), (0x900, 0x97F), (0x2010, 0x205E))
RANGES += ((0x3041, 0x3096), (0x4E00, 0x9FA5), (0xAC00, 0xD7A3), (0x1F300, 0x1F64F))


def mixed(count, special=(), seed=0):
    """The sentences, then `count` texts of scraps of them, whitespace and `special` tokens."""
    chance = random.Random(seed)

    def scrap():
        sentence = chance.choice(SENTENCES)
        start = chance.randrange(len(sentence))
        return sentence[start : start + chance.randint(1, 24)]

    def letters():
        first, last = chance.choice(RANGES)
        return "".join(chr(chance.randint(first, last)) for _ in range(chance.randint(1, 5)))

    def token():
        whole = chance.choice(special) if special else ""
        return chance.choice((whole, whole, whole, whole[:-1], whole[1:]))

    makers = (
        *[scrap] * 4,
        letters,
        token,
        lambda: unicodedata.normalize("NFD", scrap()),
        lambda: "".join(chance.choices(SPACES, k=chance.randint(1, 4))),
        lambda: chance.choice(" \n\t.-=*a0") * chance.randint(1, 40),
        lambda: str(chance.getrandbits(chance.randint(1, 40))),
        lambda: chance.choice(ODD),
    )
    made = [
        "".join(chance.choice(makers)() for _ in range(chance.randint(1, 10))) for _ in range(count)
    ]
    return [*SENTENCES, *filter(None, made)]


def without_marks(text):
    return "".join(letter for letter in text if not unicodedata.category(letter).startswith("M"))
