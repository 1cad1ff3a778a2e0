from spaem.cli import main

raise SystemExit(main())
