from benchmarks.gpu_kit.make import main

main()
