"""A reply as it is written: its parser and events, thinking control, stops, grammars, votes."""
