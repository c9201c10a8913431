"""`ptaskd map`: turns a template and its inputs into drafts. Nothing here runs a task."""
