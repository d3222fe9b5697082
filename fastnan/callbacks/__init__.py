"""The only code that imports fastai."""
