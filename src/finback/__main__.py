from finback.cli.main import main

main()
