from reprotrack.cli import main

main()
