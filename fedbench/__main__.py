from fedbench.cli.main import main

main()
