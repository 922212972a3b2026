from opstudy.cli import main

raise SystemExit(main())
