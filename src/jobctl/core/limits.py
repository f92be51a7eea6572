"""How large and how deep input may be. Each is well above real use, and what is past it is refused at once."""

MOST_LEVELS = 50  # of nesting: in YAML, an override's key, references, expressions and a row of data
MOST_EXTENDED_FILES = 200  # each counts as often as it is extended
LARGEST_SETTINGS_BYTES = 2 << 20
LONGEST_ROW_CHARACTERS = 32_000_000
