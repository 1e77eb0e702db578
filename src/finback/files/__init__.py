"""Files as people save them: text, JSON, tables and records. And where Finback keeps its own."""
