from coverage_reports.generate import main

main()
