from mera.cli.main import main

main()
