from loadtest.drills import main

main()
