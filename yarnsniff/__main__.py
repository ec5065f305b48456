from yarnsniff.cli import main

main(prog_name="yarnsniff")
