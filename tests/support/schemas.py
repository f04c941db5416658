"""Fifty JSON schemas that use, between them, most keywords that clients send. Each bounds the length of its values."""


def text(most=24, **more):
    return {"type": "string", "maxLength": most, **more}


def whole(least=0, most=1000, **more):
    return {"type": "integer", "minimum": least, "maximum": most, **more}


def like(pattern):
    return {"type": "string", "pattern": f"^{pattern}$"}


def form(name):
    return {"type": "string", "format": name, "maxLength": 40}


def some(item, least=1, most=3):
    return {"type": "array", "items": item, "minItems": least, "maxItems": most}


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


FLAG, NULL = {"type": "boolean"}, {"type": "null"}
PRICE = {"type": "number", "minimum": 0, "maximum": 99, "multipleOf": 0.25}
ADDRESS = record(street=text(), city=text(16), zip=like("[0-9]{5}"))

SCHEMAS = {
    "a person": record(name=text(), age=whole(0, 120)),
    "an order": record(id=whole(), lines=some(record(product=text(), count=whole(1, 9), price=PRICE))),
    "two addresses": {**record(home=ref("address"), work=ref("address")), "$defs": {"address": ADDRESS}},
    "a cat or a dog": {"oneOf": [record(kind={"const": "cat"}, lives=whole(1, 9)), record(kind={"const": "dog"})]},
    "a meeting": record(title=text(), day=form("date"), guests=some(like("[A-Z][a-z]{2,8}"), 2)),
    "a tree with two levels": {
        **some(ref("branch"), 1, 2),
        "$defs": {"branch": record(leaves=some(ref("leaf"), 1, 2)), "leaf": record(value=whole())},
    },
    "a city's name": text(30, minLength=3),
    "a year": whole(1900, 2100),
    "a truth value": FLAG,
    "a colour": {"enum": ["red", "green", "blue"]},
    "a mixed constant": {"enum": [1, "one", None, [1], {"one": 1}]},
    "a fixed object": {"const": {"version": 2, "tags": ["a", "b"]}},
    "five numbers": some(whole(-50, 50), 5, 5),
    "a matrix": some(some(whole(0, 9), 3, 3), 3, 3),
    "a tuple": {"type": "array", "prefixItems": [text(10), whole(), FLAG], "items": False, "minItems": 3},
    "an empty list": record(items={"type": "array", "maxItems": 0}),
    "an empty object": record(),
    "a profile with optional fields": record(["bio", "age"], name=text(), bio=text(60), age=whole()),
    "a nullable nickname": record(nickname={"type": ["string", "null"], "maxLength": 12}),
    "a number or a word": record(value={"anyOf": [whole(), text(8)]}),
    "a small even number": {"allOf": [whole(10, 99), {"multipleOf": 2}]},
    "a temperature below zero": record(celsius={"type": "integer", "exclusiveMaximum": 0, "minimum": -90}),
    "a multiple of seven": record(n=whole(1, 500, multipleOf=7)),
    "a price list": some(PRICE, 2, 4),
    "a timestamp": record(at=form("date-time")),
    "an identifier": record(id=form("uuid")),
    "a host's address": record(ip=form("ipv4"), port=whole(1, 65535)),
    "an email address": record(email=form("email")),
    "a phone number": record(phone=like(r"\+[0-9]{2} [0-9]{3}-[0-9]{4}")),
    "a hexadecimal colour": like("#[0-9a-f]{6}"),
    "a version": record(version=like(r"[0-9]\.[0-9]{1,2}\.[0-9](-rc[1-9])?")),
    "a Japanese greeting": record(挨拶={"enum": ["こんにちは", "おはよう"]}),
    "a mood": record(mood={"enum": ["🙂", "🙁"]}, why=text(40)),
    "keys that need escapes": record(**{'a "quoted" key': whole(), "back\\slash": FLAG}),
    "a long summary": record(summary=text(300, minLength=120)),
    "scores by name": {**record(), "patternProperties": {"^[a-z]{2,8}$": whole()}, "maxProperties": 2},
    "numbered flags": {**record(), "patternProperties": {"^flag_[0-9]$": FLAG}, "maxProperties": 1},
    "a deep setting": record(a=record(b=record(c=record(d=record(on=FLAG))))),
    "a wide row": record(**{f"column_{number}": whole(0, 9) for number in range(12)}),
    "a book": record(title=text(40), authors=some(text()), year=whole(1450, 2030), in_print=FLAG),
    "a recipe": record(name=text(), steps=some(text(50), 2), minutes=whole(1, 240)),
    "a review's sentiment": record(label={"enum": ["positive", "neutral", "negative"]}, stars=whole(1, 5)),
    "named entities": some(record(text=text(16), type={"enum": ["person", "place"]}), 2),
    "a worked sum": record(steps=some(record(why=text(40), result=whole()), 1, 2), answer=whole()),
    "a database query": record(
        table={"enum": ["users", "orders"]}, where=some(record(column=text(10), equals=text(10)))
    ),
    "a point on a map": record(type={"const": "Point"}, coordinates=some(whole(-90, 90), 2, 2)),
    "a chess move": record(start=like("[a-h][1-8]"), end=like("[a-h][1-8]"), check=FLAG),
    "an error": record(["details"], code={"enum": [400, 404, 500]}, message=text(50), details=NULL),
    "a described field": record(size=whole(title="Size", description="In bytes", default=1, examples=[2])),
    "an older schema": {**record(id={"$ref": "#/definitions/id"}), "definitions": {"id": like("[A-Z]{3}[0-9]{3}")}},
}
