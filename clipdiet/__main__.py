from clipdiet.cli import main

main()
