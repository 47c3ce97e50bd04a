"""Each check takes a Setting, and yields measures, figures and notes. They say "cuda", as a user would."""
