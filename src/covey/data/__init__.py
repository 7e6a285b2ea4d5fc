"""From a dataset to prompts: `files` parses, `rows` opens, `encoding` tokenises, `stream` puts in order."""
