"""A Hugging Face ``Trainer``. Only ``callback.py`` imports transformers."""
