"""Find every matmul of a jaxpr, and which of its operands is a weight.

`propagation` gives each array a `Provenance`, and `roles` classifies a matmul by its operands.
`uses` corrects a role by how the result is used. `visitor` runs the three until they agree.
"""

from jfloat.transforms.analysis.provenance import Kind, Provenance
from jfloat.transforms.analysis.sites import EquationLocation, MatmulSite, assign_unique_names
from jfloat.transforms.analysis.visitor import find_matmul_sites
