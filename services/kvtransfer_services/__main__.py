from kvtransfer_services.cli import main

main()
