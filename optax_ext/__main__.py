try:
    from optax_ext.demo import main
except ModuleNotFoundError as error:
    raise SystemExit(
        f"The demo needs {error.name}. Install this package with its `demo` extra: "
        'in a checkout, `pip install ".[demo]"`.'
    ) from error

if __name__ == "__main__":
    main()
