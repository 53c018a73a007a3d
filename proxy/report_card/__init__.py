"""The report card of `check --probe`: what each model can do through Turnout, by trying it."""
