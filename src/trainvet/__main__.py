from trainvet.cli.main import run

run()
