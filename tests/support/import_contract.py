"""A contract for `lint-imports`: a package may reach only the standard library and a few named packages."""

import sys

from importlinter import Contract, ContractCheck, fields, output
from importlinter.application.contract_utils import AlertLevel, remove_ignored_imports


class StandardLibraryOnly(Contract):
    package = fields.StringField()
    besides = fields.SetField(subfield=fields.StringField())
    ignore_imports = fields.SetField(subfield=fields.ImportExpressionField(), required=False)

    def check(self, graph, verbose):
        remove_ignored_imports(graph, self.ignore_imports, AlertLevel.ERROR)
        allowed = {*sys.stdlib_module_names, *self.besides, self.package.partition(".")[0]}
        reached = graph.find_upstream_modules(self.package, as_package=True)
        foreign = sorted(module for module in reached if module.partition(".")[0] not in allowed)
        chains = [chain for module in foreign for chain in graph.find_shortest_chains(self.package, module)]
        return ContractCheck(kept=not foreign, metadata={"chains": chains})

    def render_broken_contract(self, check):
        for chain in check.metadata["chains"]:
            output.print_error(" -> ".join(chain))
