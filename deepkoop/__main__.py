from deepkoop.cli import main

main()
