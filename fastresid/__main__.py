from fastresid.cli import main

main()
