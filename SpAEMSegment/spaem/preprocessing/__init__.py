"""Preprocessing of a scan: its modality, fan, probe, graphics, frame faults, attenuation and texture features."""
