"""All that a run learns, as the one module that its checkpoints hold."""

from torch import nn

from cst_d2.modeling.sharing import SharedStem
from cst_d2.semisup.pairs import TeacherStudentPairs, share_stem_again
from cst_d2.semisup.quota import ClassQuota


class RunNetworks(nn.Module):
    """The pairs of the cycle and of the control, and the class quota, under the keys that checkpoints use.

    The keys begin with `students.`, `teachers.`, `control_students.`, `controls.` (the control's teachers) or `quota.`.
    It holds the very modules that it is given, and lets all the networks share one frozen part.
    """

    def __init__(self, model: TeacherStudentPairs, control: TeacherStudentPairs, quota: ClassQuota | None) -> None:
        super().__init__()
        self.students = model.students
        self.teachers = model.teachers
        self.control_students = control.students
        self.controls = control.teachers
        self.quota = quota
        self.stem = SharedStem([*self.students, *self.teachers, *self.control_students, *self.controls])
        self.register_load_state_dict_post_hook(share_stem_again)

    def all_pairs(self) -> nn.ModuleDict:
        """Returns a module whose `students` and `teachers` are those of the cycle, followed by those of the control."""
        students = nn.ModuleList([*self.students, *self.control_students])
        teachers = nn.ModuleList([*self.teachers, *self.controls])
        return nn.ModuleDict({"students": students, "teachers": teachers})
