from circuit_probe.views.diagrams.painting import plot_circuit as plot_circuit
