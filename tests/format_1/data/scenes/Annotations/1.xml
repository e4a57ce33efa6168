<annotation>
<filename>1.png</filename>
<size><width>32</width><height>24</height></size>
<object><name>blue</name>
<bndbox><xmin>3</xmin><ymin>3</ymin><xmax>13</xmax><ymax>12</ymax></bndbox></object>
<object><name>red</name>
<bndbox><xmin>18</xmin><ymin>9</ymin><xmax>28</xmax><ymax>20</ymax></bndbox></object>
</annotation>
