"""The detectors that can be a teacher or a student, one to a file. MODEL.DETECTOR names one of them.

Unbiased Teacher keeps its ensemble of teacher and student here. Ours is `cst_d2.semisup.cycle.CycleSelfTraining`.
"""
