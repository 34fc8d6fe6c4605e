from fheaccel.cli import main

main()
