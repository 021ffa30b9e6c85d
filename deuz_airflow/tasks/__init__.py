"""What the operators and the sensor share. DAG files import parts of it, so those load nothing heavy."""
