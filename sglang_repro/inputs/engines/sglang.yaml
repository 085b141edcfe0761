# This project's engine, whose rules are the defaults.
rules: {}
