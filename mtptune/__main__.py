from mtptune.cli import main

main()
