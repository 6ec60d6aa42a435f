"""Enters a network namespace, and only then imports the modules that may start threads."""

from benchmarks.isolation import isolate

if __name__ == "__main__":
    isolate()

    import typer

    from benchmarks.run import run

    typer.run(run)
