from trtbuild.cli.main import run

run()
