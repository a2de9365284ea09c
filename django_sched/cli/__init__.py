"""`manage.py sched`. Each module declares its subcommands, and each is a function of (console, options)."""
