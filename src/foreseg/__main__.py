from foreseg.cli import main

main()
